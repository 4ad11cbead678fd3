data {
  int N;
  vector[N] y;
}
parameters {
  real level;
  real<lower=0> step_;
  real<lower=0> df;
  vector[N] noise;
}
model {
  level ~ std_normal();
  step_ ~ normal(0, 0.2);
  df ~ gamma(2, 0.1);
  noise ~ std_normal();
  y ~ student_t(df, 0, exp(level + step_ * cumulative_sum(noise)));
}
