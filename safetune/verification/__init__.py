"""`safetune verify`: checks memory and results on this machine, with models that it makes."""
