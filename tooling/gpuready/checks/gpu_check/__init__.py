"""`gpu-check`: put every GPU under load, and say whether to keep the machine."""
