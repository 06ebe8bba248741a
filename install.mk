# The release, and the checks of what users install. CONTRIBUTING.md explains them.

OLDEST_KERAS := $(shell sed -n 's/^dependencies.*"keras>=\([0-9.]*\).*/\1/p' pyproject.toml)
OLDEST_HOME := build/keras-$(OLDEST_KERAS)
ON_OLDEST_KERAS = PYTHONPATH=$(abspath $(OLDEST_HOME))$(PYTHONPATH:%=:%)

.PHONY: dist install-check oldest-keras oldest-keras-quick

# The wheel is built from the sdist, and without isolation so that it sees torch and JAX.
dist: setup
	rm -rf dist
	KERAS_OPT_RELEASE=1 $(BIN)/python -m build --no-isolation

install-check: dist
	$(BIN)/python -m tests.install.check $(ARGS)

# Only Keras is installed again, ahead of .venv's on the path.
$(OLDEST_HOME)/ready: | setup
	$(BIN)/pip install --quiet --no-deps --upgrade --target=$(OLDEST_HOME) keras==$(OLDEST_KERAS)
	$(ON_OLDEST_KERAS) KERAS_BACKEND=jax $(BIN)/python -c \
		'import keras; assert (keras.__version__ + ".").startswith("$(OLDEST_KERAS).")'
	touch $@

# For example: make oldest-keras SUITES=test-jax-fused ARGS="-k lookahead"
oldest-keras: kernels $(OLDEST_HOME)/ready
	$(ON_OLDEST_KERAS) $(MAKE) --jobs=$(JOBS) --output-sync --keep-going $(SUITES)
