PYTHON ?= python3.14
VENV ?= .venv

.PHONY: demo test quick lint check-wheel pack setup horovod java

demo: java setup  ## run everything on a small synthetic corpus
	@$(VENV)/bin/medspark demo

# Horovod builds beside the checks that can do without it. Then two files of tests run at a time, since a Spark
# often leaves a core idle. Threads of BLAS and torch would only wait for each other on the shared cores.
test: export OMP_NUM_THREADS = 1
test: java setup  ## the linters and every test
	$(MAKE) --no-print-directory --jobs=3 --output-sync horovod lint quick
	$(VENV)/bin/pytest -m spark --numprocesses=2 --dist=loadfile --no-loadscope-reorder --durations=10

quick: setup  ## the tests that need no JVM
	$(VENV)/bin/pytest -m "not spark"

lint: setup
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-logo

check-wheel: java setup  ## the wheel in a new environment, on standalone clusters of the oldest and newest Spark
	$(VENV)/bin/pytest tests/integration/check_wheel.py

pack:  ## dist/environment.tar.gz, for spark-submit --archives
	rm -rf build/environment build/lib
	scripts/install.sh $(PYTHON) build/environment ".[encoders]"
	scripts/install-horovod.sh build/environment/bin/python
	mkdir -p dist
	tar -C build/environment --exclude='*/pyspark/jars' --exclude='*/torch/include' --exclude='*/torch/test' \
	  -I 'gzip -1' -cf dist/environment.tar.gz .

setup: $(VENV)/.installed

horovod: $(VENV)/.horovod

JAVA_WORKS = $(shell "$(if $(JAVA_HOME),$(JAVA_HOME)/bin/)java" -version >/dev/null 2>&1 && echo yes)
java:
	@:$(if $(JAVA_WORKS),,$(error Spark needs Java 17 or later: install it (apt install openjdk-17-jre-headless)))

$(VENV)/.installed: pyproject.toml constraints.txt
	scripts/install.sh $(PYTHON) $(VENV) --editable ".[dev]"
	@touch $@

$(VENV)/.horovod: $(VENV)/.installed scripts/install-horovod.sh
	scripts/install-horovod.sh $(VENV)/bin/python
	@touch $@
