"""RMSNorm and LayerNorm, which differ only in whether rows are centred."""
