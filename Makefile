# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
READY := $(VENV)/.ready

.PHONY: install demo test lint

install: $(READY)

$(READY): requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -r requirements.txt
	touch $@

demo: $(READY)
	$(VENV)/bin/python tools/demo.py

test: $(READY)
	$(VENV)/bin/python -m pytest

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
