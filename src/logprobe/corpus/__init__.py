"""Corpora of any size: files → survey → manifest → shards of scores → the documents to keep."""
