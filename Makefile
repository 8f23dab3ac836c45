# Each target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
TPU_VENV ?= .venv-tpu
GPU_VENV ?= .venv-gpu
OLDEST_VENV ?= .venv-oldest
PIP_INSTALL = -m pip install --quiet --disable-pip-version-check
READY := $(VENV)/.ready

.PHONY: install install-gpu install-tpu demo test test-plain test-isolated lint tpu-smoke oldest-smoke

install: $(READY)
install-gpu: $(GPU_VENV)/.ready
install-tpu: $(TPU_VENV)/.ready

# libtpu is not built for every system, nor carried by every index, and only `cloud.py plan` needs it here.
$(READY): requirements.txt
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/python $(PIP_INSTALL) -r requirements.txt
	$(VENV)/bin/python $(PIP_INSTALL) libtpu==0.0.42.1 || echo 'Going on without libtpu: `cloud.py plan` will use arithmetic.'
	touch $@

$(GPU_VENV)/.ready: requirements.txt
	$(PYTHON) -m venv $(GPU_VENV)
	$(GPU_VENV)/bin/python $(PIP_INSTALL) -r requirements.txt 'tensorflow[and-cuda]'
	touch $@

# tensorflow-tpu ends at 2.20, and aborts on import with a libtpu newer than 0.0.14.
# tf-keras, and tfmot through it, ask for the distribution named tensorflow, which would be installed over it.
$(TPU_VENV)/.ready: requirements.txt
	$(PYTHON) -m venv $(TPU_VENV)
	sed -e '/^# What the tests/,$$d' -e '/^tensorflow/d' -e '/^tf-keras/d' requirements.txt > $(TPU_VENV)/rest.txt
	$(TPU_VENV)/bin/python $(PIP_INSTALL) tensorflow-tpu==2.20.0 libtpu==0.0.14 dm-tree -r $(TPU_VENV)/rest.txt
	$(TPU_VENV)/bin/python $(PIP_INSTALL) --no-deps tf-keras==2.20.1 tensorflow-model-optimization
	touch $@

$(OLDEST_VENV)/.ready: requirements.txt
	$(PYTHON) -m venv $(OLDEST_VENV)
	sed -e '/^# What the tests/,$$d' requirements.txt > $(OLDEST_VENV)/rest.txt
	$(OLDEST_VENV)/bin/python $(PIP_INSTALL) tensorflow==2.20.0 tf-keras==2.20.1 -r $(OLDEST_VENV)/rest.txt
	touch $@

demo: $(READY)
	$(VENV)/bin/python tools/demo.py

# The two halves run side by side: each spends much of its time on one core.
test: $(READY)
	$(MAKE) -j2 test-plain test-isolated

test-plain: $(READY)
	$(VENV)/bin/python -m pytest -q -p no:cacheprovider -m 'not isolated'

test-isolated: $(READY)
	tests/isolated.sh $(VENV)/bin/python -m pytest -q -p no:cacheprovider -m isolated

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# The demo on the CPU: under tensorflow-tpu, or under the plain TensorFlow of the same version, which needs no libtpu.
tpu-smoke: $(TPU_VENV)/.ready
oldest-smoke: $(OLDEST_VENV)/.ready
tpu-smoke oldest-smoke:
	rm -rf $(<D)/smoke
	RESNET_CACHE_DIR=$(<D)/smoke/cache tests/isolated.sh $(<D)/bin/python tools/demo.py --model_dir=$(<D)/smoke
