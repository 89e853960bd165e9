import argparse
from collections import Counter

parser = argparse.ArgumentParser(description="Count the words in a file.")
parser.add_argument("file")
args = parser.parse_args()

with open(args.file) as file:
    counts = Counter(file.read().lower().split())
for word, count in counts.most_common():
    print(word, count)
