"""Files on a disk or in a bucket: checkpoints, logs, versions and claims."""
