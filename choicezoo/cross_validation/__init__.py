"""Cross-validation by task and by person: PSIS-LOO, K-fold and leave-future-out."""
