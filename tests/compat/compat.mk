# The third-party programs that tests/compat runs. This needs micromamba, and Linux on x86-64.
#
# Their version pins and protobuf descriptors conflict with framelane's and with each other's, so
# each has a separate environment. KServe, Triton's Python back end and TensorRT 10's bindings have
# no builds for the project's Python version, so they use an older one.

COMPAT ?= .venv/compat
OLD_PYTHON := $(COMPAT)/conda/bin/python
COMPAT_PIP = $(@D)/bin/python -m pip install --disable-pip-version-check --quiet

.PHONY: test-compat compat-tools

test-compat: .venv/.extra-$(TEST_EXTRA) .venv/.dev compat-tools
	COMPAT=$(abspath $(COMPAT)) $(BIN)/pytest tests/compat tests/unit/backends/tensorrt/test_library.py $(ARGS)

compat-tools: $(foreach tool,tritonclient kserve triton tensorrt-10 trackers ultralytics ray,$(COMPAT)/$(tool)/.installed)

$(COMPAT)/tritonclient/.installed: tests/compat/compat.mk
	$(PYTHON) -m venv --clear $(@D)
	$(COMPAT_PIP) 'tritonclient[grpc,http]==2.76.0'
	@touch $@

# Ultralytics is under the AGPL, and only tests run it. A .pth file adds the export environment's
# PyTorch. Its OpenCV is replaced by the headless build, which needs no libGL.
PRINT_SITE_PACKAGES := -c 'import sysconfig; print(sysconfig.get_path("purelib"))'
$(COMPAT)/ultralytics/.installed: tests/compat/compat.mk $(EXPORT_VENV)/.installed
	$(EXPORT_VENV)/bin/python -m venv --clear $(@D)
	$(COMPAT_PIP) 'tritonclient[grpc,http]==2.76.0' opencv-python-headless==5.1.0.95 psutil pyyaml requests
	$(COMPAT_PIP) --no-deps ultralytics==8.4.279
	$(EXPORT_VENV)/bin/python $(PRINT_SITE_PACKAGES) > "$$($(@D)/bin/python $(PRINT_SITE_PACKAGES))/export.pth"
	@touch $@

# The test adds this checkout's client to the path.
$(COMPAT)/ray/.installed: tests/compat/compat.mk .venv/.created
	$(BIN)/python -m venv --clear $(@D)
	$(COMPAT_PIP) --constraint constraints.txt 'ray[data]==2.61.0' grpcio pillow protobuf tqdm
	@touch $@

# It scores the tracker. Its OpenCV is replaced by the headless build.
$(COMPAT)/trackers/.installed: tests/compat/compat.mk
	$(PYTHON) -m venv --clear $(@D)
	$(COMPAT_PIP) trackers==2.6.1
	$(@D)/bin/python -m pip uninstall --quiet --yes opencv-python
	$(COMPAT_PIP) opencv-python-headless==5.1.0.95
	@touch $@

$(COMPAT)/kserve/.installed: $(COMPAT)/conda/.installed
	$(OLD_PYTHON) -m venv --clear $(@D)
	$(COMPAT_PIP) kserve==0.21.0
	@touch $@

# PyTriton's wheel contains Triton 2.51, whose Python back end needs NumPy 1. perf_analyzer needs
# glibc 2.38, which comes from conda-forge below.
$(COMPAT)/triton/.installed: $(COMPAT)/conda/.installed
	$(OLD_PYTHON) -m venv --clear $(@D)
	$(COMPAT_PIP) --no-deps nvidia-pytriton==0.7.0 numpy==1.26.4 pillow==13.0.0
	$(COMPAT_PIP) --no-deps --platform manylinux_2_38_x86_64 --target $(@D) perf-analyzer==2.60.0
	@touch $@

$(COMPAT)/tensorrt-10/.installed: $(COMPAT)/conda/.installed
	$(OLD_PYTHON) -m venv --clear $(@D)
	$(COMPAT_PIP) --no-deps tensorrt-cu12-bindings==10.16.1.11
	@touch $@

$(COMPAT)/conda/.installed: tests/compat/compat.mk
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge \
		grpcurl=1.9.3 mediamtx=1.17.1 python=3.12 sysroot_linux-64=2.39 libstdcxx=16.2.0
	@touch $@
