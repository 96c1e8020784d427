"""Operations on Arrow tables and Spark DataFrames that several jobs share."""
