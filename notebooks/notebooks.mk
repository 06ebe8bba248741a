# Included by the root Makefile. For one notebook: make notebooks NOTEBOOKS=notebooks/1_quick_start.ipynb
NOTEBOOKS ?= $(sort $(wildcard notebooks/[0-9]*.ipynb))

.PHONY: notebooks notebooks-short

.venv/notebooks-ready: .venv/ready notebooks/requirements.txt
	$(BIN)/pip install --quiet -r notebooks/requirements.txt
	touch $@

notebooks: kernels .venv/notebooks-ready
	$(BIN)/python notebooks/run.py $(NOTEBOOKS) --backends $(BACKENDS) --save jax

# In this order the fifth notebook, which has the most models to compile, falls to torch.
notebooks-short: kernels .venv/notebooks-ready
	$(BIN)/python notebooks/run.py $(NOTEBOOKS) --backends jax torch tensorflow --spread --short
