"""Training scripts as the users of five frameworks would write them. None of them knows of our library.

Each also runs alone, and leaves its framework's files in the current folder:

    python [-m sparse_grad.torch] bench/scripts/train_recbole.py BPR DATA/gowalla/train.txt.gz [--fused]
"""
