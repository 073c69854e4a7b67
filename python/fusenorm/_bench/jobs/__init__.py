"""`fusenorm bench --jobs`: whole jobs, through the real trainers and `generate`.

`models`, `training`, `loops` and `generation` import transformers, so only a contender's process
loads them.
"""
