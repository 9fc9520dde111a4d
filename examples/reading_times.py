"""From the scores of the Natural Stories words to a table for regression: see docs/reading-times.md.

python examples/reading_times.py surprisal.csv processed_wordinfo.tsv regression.csv
"""

import csv
import sys

import pandas as pd

scores, times, output = sys.argv[1:]
words = pd.read_csv(scores, keep_default_na=False, na_values=[""]).sort_values(["item", "zone"])
words["length"] = words.word.str.len()
words["previous_surprisal"] = words.groupby("item").surprisal_corrected_bits.shift()
reading = pd.read_csv(times, sep="\t", quoting=csv.QUOTE_NONE, usecols=["item", "zone", "meanItemRT"])
table = words.merge(reading, on=["item", "zone"], validate="one_to_one")
table.to_csv(output, index=False)

predictors = table[["surprisal_bits", "surprisal_corrected_bits", "previous_surprisal", "length"]]
print(f"{len(table):,} words")
print(
    pd.DataFrame({how: predictors.corrwith(table.meanItemRT, method=how) for how in ("pearson", "spearman")}).round(3)
)
