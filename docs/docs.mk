# Included by the root Makefile.
# The signatures in the reference are formatted by the ruff on the PATH.
MKDOCS = PATH=$(abspath $(BIN)):$$PATH KERAS_BACKEND=torch KERAS_OPT_KERNELS=reference \
	NO_MKDOCS_2_WARNING=1 mkdocs
LINKED := README.md CHANGELOG.md CONTRIBUTING.md LICENSE docs examples keras_opt notebooks

.PHONY: docs docs-serve

.venv/docs-ready: .venv/ready docs/requirements.txt
	@echo "Installing the site generator."
	$(BIN)/pip install --quiet -r docs/requirements.txt
	touch $@

build/manual: docs/docs.mk
	rm -rf $@ && mkdir -p $@
	ln -s $(LINKED:%=../../%) $@

docs: .venv/docs-ready build/manual
	$(MKDOCS) build --config-file docs/mkdocs.yml

docs-serve: .venv/docs-ready build/manual
	$(MKDOCS) serve --config-file docs/mkdocs.yml
