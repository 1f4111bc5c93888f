"""Prints, as JSON, what PyPI's hdrhistogram makes of the interval log that is named."""

import json
import sys

from hdrh.histogram import HdrHistogram
from hdrh.log import HistogramLogReader

AN_HOUR_NS = 3_600_000_000_000
PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99_9": 99.9, "p99_99": 99.99}

total = HdrHistogram(1, AN_HOUR_NS, 3)
reader = HistogramLogReader(sys.argv[1], total)
intervals = 0
while reader.add_next_interval_histogram(total):
    intervals += 1

times = {name: total.get_value_at_percentile(at) for name, at in PERCENTILES.items()}
times["max"] = total.get_max_value()
summary = {"intervals": intervals, "messages": total.get_total_count(), "times": times}
print(json.dumps(summary))
