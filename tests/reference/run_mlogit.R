# Write mlogit.json in this directory. It requires the R packages mlogit, sandwich and jsonlite.
#
#   python tests/reference/rankings.py > RANKINGS.csv
#   CHOICEZOO_REFERENCE_DATA=DIRECTORY Rscript tests/reference/run_mlogit.R RANKINGS.csv

suppressPackageStartupMessages(library(mlogit))

data_directory <- Sys.getenv("CHOICEZOO_REFERENCE_DATA")
arguments <- commandArgs(trailingOnly = TRUE)
if (data_directory == "" || length(arguments) != 1) {
  stop("Set CHOICEZOO_REFERENCE_DATA, and pass the path of the CSV that rankings.py prints.")
}
script_path <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))
output_directory <- dirname(script_path)

label_parameters <- function(values) {
  labels <- sub("(Intercept):", "asc_", names(values), fixed = TRUE)
  as.list(setNames(c(values), labels))
}

make_case_record <- function(fit, description, covariances, ...) {
  score <- colSums(sandwich::estfun(fit))
  newton_step <- max(abs(vcov(fit) %*% score) / sqrt(diag(vcov(fit))))
  stopifnot(newton_step < 0.01)
  list(
    tool = paste("R mlogit", packageVersion("mlogit")),
    model = description,
    ...,
    newton_step_in_se = newton_step,
    loglik = as.numeric(logLik(fit)),
    aic = AIC(fit),
    estimates = label_parameters(coef(fit)),
    se = lapply(covariances, function(covariance) label_parameters(sqrt(diag(covariance))))
  )
}

electricity <- read.csv(file.path(data_directory, "electricity.csv"))
electricity$choice <- electricity$choice == 1
person_ids <- electricity$id[electricity$choice]
mnl_fit <- mlogit(
  choice ~ pf + cl + loc + wk + tod + seas | 0,
  dfidx(electricity, idx = c("chid", "alt"))
)

rankings <- read.csv(arguments[1])
ranked_fit <- mlogit(
  rank ~ a + b,
  dfidx(rankings, idx = c("task", "alt"), choice = "rank", ranked = TRUE),
  reflevel = "p"
)

cases <- list(
  electricity_mnl = make_case_record(
    mnl_fit,
    "MNL with generic pf, cl, loc, wk, tod and seas, and no constants.",
    list(
      hessian = vcov(mnl_fit),
      robust = sandwich::sandwich(mnl_fit),
      clustered = sandwich::vcovCL(mnl_fit, cluster = person_ids, type = "HC0", cadjust = TRUE)
    ),
    note = paste0(
      "Errors by sandwich ", packageVersion("sandwich"), ". Robust has one score a task and no ",
      "small-sample factor. Clustered is vcovCL by person, HC0, with the variance times G / (G - 1)."
    ),
    n_clusters = length(unique(person_ids))
  ),
  ranked = make_case_record(
    ranked_fit,
    "Exploded logit of the full rankings of rankings.py, with constants (base p) and generic a and b.",
    list(hessian = vcov(ranked_fit)),
    sum_a_times_rank = sum(rankings$a * rankings$rank)
  )
)
jsonlite::write_json(
  list(cases = cases), file.path(output_directory, "mlogit.json"),
  auto_unbox = TRUE, digits = NA, pretty = TRUE
)
