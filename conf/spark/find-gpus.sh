#!/usr/bin/env bash
# Spark's GPU discovery script.
set -euo pipefail
echo "{\"name\": \"gpu\", \"addresses\": [$(nvidia-smi --query-gpu=index --format=csv,noheader | sed 's/.*/"&"/' | paste -sd,)]}"
