"""The chart shows what `nbdist.log` was given."""
