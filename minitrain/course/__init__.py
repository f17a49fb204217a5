"""The course: starter code cut from this package's own source, a grader, and bundles for three platforms."""
