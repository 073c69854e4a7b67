"""Jobs of other families, trainers, lengths, ranks and dtypes, to which nothing was tuned."""

from dataclasses import replace

import torch

from fusenorm._bench.jobs.table import JOBS, PLAIN, Job, sizes

_HALF = torch.bfloat16
_QWEN3_06B = JOBS["grpo"].config
_LLAMA_1B = sizes(16, 2048, 8192, 32, 8) | {"model_type": "llama", "vocab_size": 128256}
_LLAMA_1B |= {"head_dim": 64, "tie_word_embeddings": True}
_GEMMA3_1B = sizes(26, 1152, 6912, 4, 1) | {"model_type": "gemma3_text", "sliding_window": 512}
_OLMOE = sizes(8, 2048, 1024, 16, 16) | {"model_type": "olmoe"}  # half of its layers
_BERT = {"model_type": "bert"}
_GPT2 = {"model_type": "gpt2"}
_T5_BASE = {"model_type": "t5", "num_hidden_layers": 12, "hidden_size": 768, "d_ff": 2048}
_T5_BASE |= {"num_attention_heads": 12, "num_decoder_layers": 12}
_T5_BASE |= {"feed_forward_proj": "gated-gelu", "decoder_start_token_id": 0}

_SHORT, _SENTENCES = (8, 60, 256), (4, 30, 128)
_SCORES, _SEQ2SEQ = "ForSequenceClassification", "ForSeq2SeqLM"
_ST = "sentence_transformers:SentenceTransformerTrainer"
_GENERATE = Job(_LLAMA_1B, 8, 48, None, _HALF, _SHORT)

ALL = JOBS | {
    "gemma": Job(_GEMMA3_1B, 4, 4, dtype=_HALF),
    "experts": Job(_OLMOE, 8, 4, dtype=_HALF),
    "long": Job(
        _LLAMA_1B, 2, 3, dtype=_HALF, lengths=(999, 3000, 8192), options={"max_length": 8192}
    ),
    "rank-64": Job(_LLAMA_1B, 16, 4, dtype=_HALF, lengths=_SHORT, lora={"r": 64}),
    "float16": Job(_GPT2, 8, 6, PLAIN, options={"bf16": False, "fp16": True}),
    "dpo": Job(_QWEN3_06B, 8, 4, "trl:DPOTrainer", _HALF, _SHORT),
    "reward": Job({**_QWEN3_06B, "num_labels": 1}, 8, 4, "trl:RewardTrainer", task=_SCORES),
    # Each contender draws other dropout masks, and a loss of 32 scores shows that.
    "classifier": Job(_BERT, 32, 8, PLAIN, lengths=_SHORT, task=_SCORES, compared=0),
    "t5": Job(_T5_BASE, 16, 4, PLAIN, lengths=_SHORT, task=_SEQ2SEQ),
    "embedder": Job(_BERT, 64, 6, _ST, lengths=_SENTENCES, task=""),
    "own-loop": Job(_LLAMA_1B, 8, 4, "own_loop", _HALF, patch={"keep_logits": False}),
    "encode": Job(_BERT, 32, 32, "encode", lengths=_SHORT, task=""),
    "rerank": Job({**_BERT, "num_labels": 1}, 32, 32, "rerank", _HALF, _SHORT, task=_SCORES),
    "generate-gemma": replace(_GENERATE, config=_GEMMA3_1B, options={"repetition_penalty": 1.1}),
    "generate-beams": replace(_GENERATE, rows=2, dtype=torch.float16, options={"num_beams": 4}),
    "generate-experts": replace(_GENERATE, config=_OLMOE),
    "generate-gpt2": replace(_GENERATE, config=_GPT2, rows=1, dtype=torch.float32),
    "generate-t5": replace(_GENERATE, config=_T5_BASE, task=_SEQ2SEQ),
}
