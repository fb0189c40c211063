PYTHON ?= python3
INSTALL = pip install --quiet --disable-pip-version-check
OUT ?= build/gpu-check
WHEELS = build/wheels
VENDOR = src/rankwise/report/html/vendor
VENDORED = LICENSE dist/uPlot.iife.min.js dist/uPlot.min.css
TUTORIAL = tests/docs/test_tutorial.py
# Many tests wait for other processes, so three keep two cores busy.
PYTEST = .venv/bin/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: demo test test-thorough install lint vendor docs test-oldest gpu-check gpu-check-wheels

demo: .venv-demo/ready
	.venv-demo/bin/rankwise analyze examples/slow_loader

test: install
	$(PYTEST) -m 'not thorough' --ignore $(TUTORIAL)
	.venv/bin/pytest $(TUTORIAL)

test-thorough: install
	$(PYTEST) -m thorough

# The recording tests on torch 2.6, and the command around a job that also has the oldest Python.
test-oldest: .venv-oldest/ready
	RANKWISE_TEST_JOB_PYTHON=$(CURDIR)/.venv-oldest/job/bin/python .venv-oldest/tests/bin/python -m pytest \
		--numprocesses 2 --dist loadfile tests/capture tests/cli/test_record.py

# It uses the torch and Triton of $(PYTHON). Any other library comes from $(WHEELS) if it is there.
gpu-check:
	rm -rf build/libraries
	if [ -d $(WHEELS) ]; then $(PYTHON) -m $(INSTALL) --no-index --no-deps --upgrade --target build/libraries $(WHEELS)/*.whl; fi
	PYTHONPATH=$(CURDIR)/src:$(CURDIR)/build/libraries$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) -m benchmarks.gpu_check $(OUT)

# Run this where there is a network, for a machine that has none.
gpu-check-wheels: FOR_PYTHON ?= 3.12
gpu-check-wheels:
	rm -rf $(WHEELS)
	$(PYTHON) -m pip download --quiet --dest $(WHEELS) --only-binary :all: --python-version $(FOR_PYTHON) \
		deflate google-re2 isal msgspec typer zstandard hypothesis pytest

install: .venv/ready

lint: install node_modules/.package-lock.json
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	node_modules/.bin/eslint src
	for file in $(VENDORED); do cmp node_modules/uplot/$$file $(VENDOR)/$${file##*/} || exit; done

# The pages carry uPlot's files as its package has them, so that installing rankwise needs no npm.
vendor: node_modules/.package-lock.json
	cd node_modules/uplot && cp $(VENDORED) $(CURDIR)/$(VENDOR)

node_modules/.package-lock.json: package-lock.json
	npm ci --silent --ignore-scripts

docs: install
	.venv/bin/mkdocs build --strict

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/$(INSTALL) --editable .
	touch $@

.venv-oldest/ready: pyproject.toml
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-oldest/job --channel conda-forge python=3.10 numpy 'pytorch=2.6.0=cpu_generic*'
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-oldest/tests --channel conda-forge python=3.11 pip numpy 'pytorch=2.6.0=cpu_generic*'
	.venv-oldest/tests/bin/python -m $(INSTALL) --editable '.[torch]' hypothesis prometheus-client pytest pytest-xdist
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/$(INSTALL) --no-compile torch==2.13.0
	.venv/bin/$(INSTALL) --no-compile --editable '.[comms,embedding,history,kernels,plot,tables,remote,dask,dev]'
	@# pip would compile on one core, and also the libraries' own tests and models. A few files need a later Python.
	.venv/bin/python -m compileall -qq -j 0 -x '/(tests|transformers/models)/' src .venv/lib || true
	touch $@
