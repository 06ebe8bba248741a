# KerasHub, for docs/keras-hub.md and the benchmarks. For another backend than torch:
# make test-keras-hub BACKEND=jax

HUB_HOME := .venv/keras-hub

.PHONY: test-keras-hub

.venv/keras-hub-ready: .venv/ready benchmarks/requirements-keras-hub.txt
	@echo "Installing KerasHub and its Keras into $(HUB_HOME)."
	rm -rf $(HUB_HOME)
	$(BIN)/pip install --quiet --no-deps --target=$(HUB_HOME) -r benchmarks/requirements-keras-hub.txt
	touch $@

test-keras-hub: kernels .venv/keras-hub-ready
	PYTHONPATH=$(abspath $(HUB_HOME))$(PYTHONPATH:%=:%) KERAS_BACKEND=$(or $(BACKEND),torch) \
		KERAS_OPT_KERNELS=fused $(BIN)/python -m pytest -p no:cacheprovider tests/on_keras_hub.py
