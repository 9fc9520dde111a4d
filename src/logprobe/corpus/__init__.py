"""Corpora of any size.

Scoring (score.py): sources → survey → manifest → run → shard, on a cluster, with resuming.
Filtering (filter.py): rules → features → ranking → copying and report.
"""
