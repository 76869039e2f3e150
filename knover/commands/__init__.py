"""One module for each job or tool, and the parts that several of them share.

Every command is imported before a conf is checked. So it imports Paddle, and other slow libraries, inside `run`.
"""
