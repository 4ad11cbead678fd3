data {
  int N;
  vector[N] y;
}
parameters {
  real level;
  real<lower=0> step_;
  vector[N] noise;
}
model {
  level ~ std_normal();
  step_ ~ normal(0, 0.2);
  noise ~ std_normal();
  y ~ normal(0, exp(level + step_ * cumulative_sum(noise)));
}
