"""Files to tables and back.

Reading goes from a path to sources (`finding`, `sources`), bytes and lines (`streams`), records (`reader`, `formats`)
and tables (`tables`). `writing` makes files that appear whole. `runs` and `migrations` serve what logprobe stores.
"""
