"""Plain ExecuTorch code behind the fixes. Each module is shown to the user whole, to paste."""
