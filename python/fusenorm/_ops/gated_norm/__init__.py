"""RMSNorm with a SiLU gate."""
