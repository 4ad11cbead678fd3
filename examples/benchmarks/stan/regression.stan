data {
  int N;
  vector[N] x;
  vector[N] y;
}
parameters {
  real a;
  real b;
  real<lower=0> sigma;
}
model {
  a ~ normal(2, 3);
  b ~ std_normal();
  sigma ~ exponential(1);
  y ~ normal(a + b * x, sigma);
}
