# make serve    Install what this machine needs and serve. ARGS="--port 9000" passes flags.
# make install-export
#               Install PyTorch into .venv/export. `make serve` does so when a model needs it.
# make test     Install, then check lint, formatting and types, and run the tests.
# make test-export
#               Run the tests that need PyTorch, in .venv/export.
# make test-compat
#               Run Triton's and KServe's own clients against the server.
# make test-deploy
#               Check the Dockerfile, chart, alerts and dashboard with the real tools.
# make test-install
#               Install and serve on the oldest and the newest supported Python.
# make stubs    Regenerate the stubs from the .proto files.
#
# EXTRA=server|gpu|gpu-cu13|rtx overrides the choice of extra. PYTHON= chooses the interpreter.

BIN := .venv/bin
EXPORT_VENV := .venv/export
PLATFORM := $(shell uname -s)-$(shell uname -m)
GPU_EXTRAS := gpu gpu-cu13 rtx

# The newest version of CUDA that the driver supports, such as 12.8. Empty with no driver.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version *: *\([0-9][0-9.]*\).*/\1/p')
# TensorRT 11 needs driver 535, which is CUDA 12.2. Its CUDA 12 build is for x86-64 only.
CUDA_12_EXTRA := $(if $(filter %-x86_64,$(PLATFORM)),gpu,server)
USABLE_CUDA := $(filter-out 9.% 10.% 11.% 12.0 12.1,$(CUDA))
DRIVER_EXTRA := $(if $(USABLE_CUDA),$(if $(filter 12.%,$(CUDA)),$(CUDA_12_EXTRA),gpu-cu13),server)
# With no GPU, TensorRT for RTX still builds plans and NVRTC still compiles kernels.
RTX_SUPPORTED := $(if $(CUDA),,$(filter Linux-x86_64,$(PLATFORM)))

SERVE_EXTRA := $(or $(EXTRA),$(DRIVER_EXTRA))
TEST_EXTRA := $(or $(EXTRA),$(if $(RTX_SUPPORTED),rtx,$(DRIVER_EXTRA)))
PIP_INSTALL := -m pip install --disable-pip-version-check --constraint constraints.txt
INSTALL := $(BIN)/python $(PIP_INSTALL)

ifneq ($(filter-out server $(GPU_EXTRAS),$(EXTRA)),)
$(error EXTRA is "$(EXTRA)", not one of server, gpu, gpu-cu13, rtx)
endif
ifeq ($(EXTRA)-$(CUDA_12_EXTRA),gpu-server)
$(error TensorRT 11 has no CUDA 12 build for $(PLATFORM): use driver 580 or newer and EXTRA=gpu-cu13)
endif

# In order of preference. TensorRT and ONNX Runtime have no builds for 3.15, so only serving on
# the CPU may use it.
PYTHON_VERSIONS := $(shell cat .python-version) 3.13 3.12
PYTHON_VERSIONS += $(if $(filter-out serve install-export server,$(MAKECMDGOALS) $(SERVE_EXTRA)),,3.15)
REQUESTED_PYTHON := $(PYTHON)
FIND_PYTHON := scripts/find-python "$(strip $(PYTHON_VERSIONS))" "$(REQUESTED_PYTHON)"
PYTHON ?= "$$($(FIND_PYTHON))"

# .venv is created again if its Python is unsupported, or is not the one that PYTHON names.
PRINT_VERSION := -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2>/dev/null
VENV_VERSION := $(shell $(BIN)/python $(PRINT_VERSION))
REQUESTED_VERSION := $(if $(REQUESTED_PYTHON),$(shell $(PYTHON) $(PRINT_VERSION)),$(VENV_VERSION))
VENV_IS_USABLE := $(filter $(REQUESTED_VERSION),$(filter $(PYTHON_VERSIONS),$(VENV_VERSION)))

.PHONY: serve install-export test test-export stubs $(if $(VENV_IS_USABLE),,.venv/.created)
.NOTPARALLEL:

serve: .venv/.extra-$(SERVE_EXTRA)
	FRAMELANE_EXPORT_SETUP='flock .venv make install-export' exec $(BIN)/framelane serve $(ARGS)

install-export: $(EXPORT_VENV)/.installed

test: .venv/.extra-$(TEST_EXTRA) .venv/.dev $(if $(RTX_SUPPORTED),.venv/.tensorrt-bindings)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --numprocesses 2 --dist loadfile

# PyTorch needs CUDA 13's packages, so with the `gpu` extra these tests run on the CPU.
test-export: $(EXPORT_VENV)/.installed-$(patsubst gpu,server,$(TEST_EXTRA))
	$(EXPORT_VENV)/bin/pytest tests/export $(if $(filter gpu,$(TEST_EXTRA)),-m 'not gpu') $(ARGS)

stubs: .venv/.dev
	$(BIN)/python tests/unit/proto/test_stubs.py

# The GPU extras' packages overwrite or shadow each other. This removes them from the environment
# of the target $(1)$*, unless its stamp file is the only GPU extra's. `server` is part of each.
define remove_other_gpu_extras
@stamps=$$(ls $(addprefix $(1),$(GPU_EXTRAS)) 2>/dev/null); \
if [ $* != server ] && [ "$$stamps" != $@ ]; then \
	rm -f $$stamps; \
	$(@D)/bin/python -m pip list --disable-pip-version-check --format freeze | cut -d= -f1 \
		| grep -iE '^(cupy|tensorrt|nvidia.cuda.(nvrtc|runtime))' \
		| xargs --no-run-if-empty $(@D)/bin/python -m pip uninstall --yes; \
fi
endef

.venv/.extra-%: pyproject.toml constraints.txt .venv/.created
	$(call remove_other_gpu_extras,.venv/.extra-)
	$(INSTALL) --editable '.[$*]'
	@touch $@

# The pip that comes with Python 3.12 has no --group.
.venv/.dev: pyproject.toml constraints.txt .venv/.created
	$(INSTALL) pip
	$(INSTALL) --editable '.[int8,parquet,plot,tracing]' --group dev
	@touch $@

# Only the bindings. A test checks that they have every name that the GPU back end uses.
.venv/.tensorrt-bindings: Makefile .venv/.created
	$(INSTALL) --no-deps --upgrade --target .venv/tensorrt-11 tensorrt-cu12-bindings==11.5.0.63
	@touch $@

# The server looks for PyTorch here. Its CUDA packages stay off the server's path.
$(EXPORT_VENV)/.installed: pyproject.toml constraints.txt .venv/.created
	$(BIN)/python -m venv $(@D)
	$(@D)/bin/python $(PIP_INSTALL) pip --editable '.[export]'
	@touch $@

$(EXPORT_VENV)/.installed-%: $(EXPORT_VENV)/.installed
	$(call remove_other_gpu_extras,$(@D)/.installed-)
	$(@D)/bin/python $(PIP_INSTALL) --editable '.[export,$*]' --group dev
	@touch $@

.venv/.created:
	$(if $(VENV_IS_USABLE),,python=$$($(FIND_PYTHON)) && "$$python" -m venv --clear .venv)
	@touch $@

include tests/deploy/deploy.mk
include tests/compat/compat.mk
include tests/install/install.mk
