# Fit a correlated mixed logit with bayesm, in a subprocess started by run.py. It uses one normal
# component, the default priors and 20,000 iterations, of which the first 4,000 are discarded.
#
# Usage: Rscript with_bayesm.R MODEL DATA_PATH SEED DRAWS OUTPUT_PATH
arguments <- commandArgs(trailingOnly = TRUE)
table <- read.csv(arguments[2])
terms <- names(table)[-(1:4)]
set.seed(as.integer(arguments[3]))

person_data <- lapply(split(table, table$id), function(person_rows) {
  list(y = person_rows$alt[person_rows$choice == 1], X = as.matrix(person_rows[terms]))
})
fit <- bayesm::rhierMnlRwMixture(
  Data = list(p = max(table$alt), lgtdata = unname(person_data)),
  Prior = list(ncomp = 1),
  Mcmc = list(R = 20000, keep = 5, nprint = 0)
)

draws <- t(sapply(fit$nmix$compdraw[-(1:800)], function(draw) {
  c(draw[[1]]$mu, sqrt(diag(solve(tcrossprod(draw[[1]]$rooti)))))
}))
colnames(draws) <- c(paste0("mean_", terms), paste0("sd_", terms))
write.csv(cbind(draws, chain = 0), arguments[5], row.names = FALSE)
