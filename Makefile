PYTHON ?= python3
INSTALL = pip install --quiet --disable-pip-version-check
TUTORIAL = tests/docs/test_tutorial.py

.PHONY: demo test install lint docs

demo: .venv-demo/ready
	.venv-demo/bin/rankwise analyze examples/slow_loader

test: install
	.venv/bin/pytest --numprocesses 2 --dist loadfile --ignore $(TUTORIAL)
	.venv/bin/pytest $(TUTORIAL)

install: .venv/ready

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

docs: install
	.venv/bin/mkdocs build --strict

.venv-demo/ready: pyproject.toml
	$(PYTHON) -m venv .venv-demo
	.venv-demo/bin/$(INSTALL) --editable .
	touch $@

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	.venv/bin/$(INSTALL) --no-compile torch==2.13.0
	.venv/bin/$(INSTALL) --no-compile --editable '.[comms,embedding,history,kernels,plot,tables,remote,dask,dev]'
	@# pip would compile on one core, and also the libraries' own tests and models. A few files need a later Python.
	.venv/bin/python -m compileall -qq -j 0 -x '/(tests|transformers/models)/' src .venv/lib || true
	touch $@
