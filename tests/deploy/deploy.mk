# These checks need root on Debian, with Buildah, micromamba and apt's package lists.

DEPLOY_TOOLS ?= $(CURDIR)/.venv/deploy
CONDA_CREATE := micromamba create --quiet --yes --override-channels --channel conda-forge --prefix

.PHONY: test-deploy
test-deploy: .venv/.extra-$(TEST_EXTRA) .venv/.dev $(DEPLOY_TOOLS)/.installed
	DEPLOY_TOOLS=$(DEPLOY_TOOLS) $(BIN)/pytest tests/deploy $(ARGS)

# `base` replaces the Dockerfile's base image: a minimal Debian, with Python in /usr/local.
# conda-forge's prometheus lacks promtool.
$(DEPLOY_TOOLS)/.installed: tests/deploy/deploy.mk tests/deploy/write_crds.py
	rm -rf --one-file-system $(addprefix $(@D)/,programs debian base python)
	$(CONDA_CREATE) $(@D)/programs actionlint=1.7.12 bubblewrap=0.11.1 \
		docker-compose=5.5.1 etcd=3.4.16 kubernetes-client=1.34.3 kubernetes-helm=4.2.0 \
		kubernetes-server=1.34.3 prometheus=2.34.0
	mkdir $(@D)/debian
	cd $(@D)/debian && apt-get download --quiet debootstrap prometheus \
		&& for package in *.deb; do dpkg --extract $$package .; done
	cp $(@D)/debian/usr/bin/promtool $(@D)/programs/bin
	DEBOOTSTRAP_DIR=$(@D)/debian/usr/share/debootstrap $(@D)/debian/usr/sbin/debootstrap \
		--variant=minbase bookworm $(@D)/base > $(@D)/debian/log
	$(CONDA_CREATE) $(@D)/python python=3.14 pip
	rm -r $(@D)/base/usr/local
	cp -a $(@D)/python $(@D)/base/usr/local
	$(@D)/python/bin/python -m pip install --quiet cloudcoil==0.6.0 \
		cloudcoil-models-keda==2.16.1.0 cloudcoil-models-prometheus-operator==0.80.1.0
	$(@D)/python/bin/python tests/deploy/write_crds.py > $(@D)/crds.json
	@touch $@
