data {
  int N;
  matrix[N, 500] x;
  vector[N] y;
}
parameters {
  real<lower=0> tau;
  real<lower=0> sigma;
  real<lower=0> slab;
  vector<lower=0>[500] local;
  vector[500] unit;
}
model {
  vector[500] width = tau * local;
  tau ~ cauchy(0, 0.01);
  sigma ~ lognormal(0, 1);
  slab ~ inv_gamma(4, 8);
  local ~ cauchy(0, 1);
  unit ~ std_normal();
  y ~ normal_id_glm(x, 0, width .* sqrt(slab ./ (slab + square(width))) .* unit, sigma);
}
