"""The steps of `convert.py`. They import nothing of dropgate."""
