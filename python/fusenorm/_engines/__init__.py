"""The plugins that vLLM and SGLang load through our entry points."""
