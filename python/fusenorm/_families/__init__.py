"""Operations that share a call record, its checks, and its fused and native routes."""
