"""What users get back: posteriors, trees, comparisons and plots."""
