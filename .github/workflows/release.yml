# Attaches the wheels and the sdist to a GitHub release. Nothing goes to a package registry.
# This workflow has never run: only actionlint has checked it.
name: Release

on:
  release:
    types: [published]
  workflow_dispatch:
  # Nothing else compiles the bindings for the stable ABI.
  pull_request:
    paths: ["extension/**", pyproject.toml, .github/workflows/release.yml]

permissions:
  contents: read

jobs:
  build:
    name: make wheels
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - run: make wheels
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  quick-start:
    name: Quick start, Python ${{ matrix.python }}
    needs: build
    runs-on: ubuntu-22.04 # As on Colab and Kaggle.
    timeout-minutes: 20
    strategy:
      matrix:
        include:
          - { python: "3.11", wheel: cp311 }
          - { python: "3.12", wheel: abi3 }
          - { python: "3.13", wheel: abi3 }
    steps:
      - uses: actions/checkout@v4
        with:
          sparse-checkout: notebooks
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: pip install dist/*-${{ matrix.wheel }}-*.whl matplotlib nbclient scikit-learn
      - shell: bash
        run: |
          python notebooks/run.py notebooks/01_quick_start.ipynb | tee printed
          grep -q "over native" printed

  attach:
    name: Attach to the release
    if: github.event_name == 'release'
    needs: quick-start
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release upload "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
