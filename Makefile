PYTHON ?= python3

.PHONY: demo test install lint

demo: .venv-demo/ready
	.venv-demo/bin/rankwise analyze examples/slow_loader

test: install
	.venv/bin/pytest --numprocesses 2 --dist loadfile

install: .venv/ready

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/pip install --quiet --disable-pip-version-check --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check torch==2.13.0
	.venv/bin/pip install --quiet --disable-pip-version-check --editable '.[comms,embedding,history,kernels,plot,tables,remote,dask,dev]'
	.venv/bin/python -m compileall -q src
	touch $@
