"""Speed and memory, each as a ratio from one run: tox -e bench"""
