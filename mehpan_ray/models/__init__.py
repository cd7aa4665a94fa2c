"""The models, one directory each, and the code that fits, saves and explains any of them."""
