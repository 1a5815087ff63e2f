name: Newest releases

# Finds out within a week that a release has broken nbdist, whatever the repository pins.
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  newest:
    name: ${{ matrix.part }}, on the newest torch
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        part: [simulated, newest, newest-python]
    env:
      UNPINNED: 1
    steps:
      - run: apt-get update -q && apt-get install -y -q bzip2 git python3-dev python3-pip python3-venv
      - uses: actions/checkout@v4
      - if: matrix.part == 'newest-python'
        uses: mamba-org/setup-micromamba@v2
      - name: Ask for the newest torch
        run: |
          version=$(python3 -m pip index versions torch | sed -n 's/^torch (\(.*\))$/\1/p')
          test -n "$version"
          echo "torch==$version" | tee requirements-newest.txt
      - run: make test-long PARTS=${{ matrix.part }}
