data {
  int N;
  row_vector[6] t;
  matrix[N, 6] y;
}
transformed data {
  matrix[2, 6] design = append_row(rep_row_vector(1, 6), t);
  vector[6 * N] flat = to_vector(y);
}
parameters {
  row_vector[2] mean_;
  real<lower=0> sigma;
  row_vector<lower=0>[2] spread;
  matrix[N, 2] own;
}
model {
  mean_ ~ normal(0, 2);
  sigma ~ lognormal(-0.5, 0.5);
  spread ~ std_normal();
  for (k in 1:2) own[:, k] ~ normal(mean_[k], spread[k]);
  flat ~ normal(to_vector(own * design), sigma);
}
