import os

# Tiny matrices gain nothing from more threads, and idle ones spin. NumPy reads this as it is imported.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
