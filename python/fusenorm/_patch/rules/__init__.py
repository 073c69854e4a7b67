"""One fusion a module.

`norm`, `gated_norm` and `lora` recognise whole modules. The others rewrite a `Draft`.
"""
