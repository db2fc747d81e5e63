"""The gated delta rule, behind Gated DeltaNet and Kimi Delta Attention."""
