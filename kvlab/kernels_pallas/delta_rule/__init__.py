"""The gated delta rule: the linear attention of Gated DeltaNet and Kimi Delta Attention."""
