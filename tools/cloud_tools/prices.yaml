# US dollars. To use your own, give any of these lines in a file as --prices.

# For each chip and hour, in the central US: skypilot-catalog's gcp/vms.csv, which is undated.
# Spot prices differ twofold between regions.
v2: 1.125
v2_spot: 0.34
v3: 2.00
v3_spot: 0.51
v4: 3.22
v4_spot: 0.92
v5e: 1.20
v5e_spot: 0.24
v5p: 4.20
v5p_spot: 0.93
v6e: 2.70
v6e_spot: 0.57

# For each GB and month. Standard storage in one US region: cloud.google.com/storage/pricing-examples.
bucket: 0.020
# An SSD persistent disk, which costs more than a balanced one: the README of quick-cloud-TPU-vision.
disk: 0.187
