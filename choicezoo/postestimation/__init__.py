"""Post-estimation analysis: willingness to pay, part-worths, elasticities, scenarios and demand."""
