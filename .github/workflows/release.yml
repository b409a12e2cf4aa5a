# Builds the sdist and the wheels. A version tag also publishes them, by PyPI's trusted publishing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        python: [cp314, cp315]
    steps:
      - uses: actions/checkout@v4
      - run: pipx run "cibuildwheel~=4.4" --only ${{ matrix.python }}-manylinux_x86_64 --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.python }}
          path: dist/

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: PYG_KNN_CPU_ONLY=1 pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/

  publish:
    if: github.ref_type == 'tag'
    needs: [wheels, sdist]
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
