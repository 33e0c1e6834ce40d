//! Word lists. A table is `written=spoken` pairs separated by semicolons.

pub fn find(table: &'static str, written: &str) -> Option<&'static str> {
    table.split(';').find_map(|pair| pair.rsplit_once('=').filter(|(key, _)| *key == written)).map(|(_, said)| said)
}

/// Whether `word` is in a list separated by spaces.
pub fn is_among(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// One of the comma-separated forms in a table entry.
pub fn form(forms: &str, index: usize) -> &str {
    forms.split(',').nth(index).unwrap_or_default()
}

/// These come before a name.
pub const TITLES: &str = "mr=mister;mrs=missus;ms=miz;dr=doctor;prof=professor;st=saint;mt=mount;gen=general;\
    gov=governor;sen=senator;rep=representative;rev=reverend;capt=captain;lt=lieutenant;sgt=sergeant;col=colonel;\
    pres=president;hon=honorable";

/// These are abbreviations only with a dot and a number after them.
pub const NUMBERED: &str = "no=number;nos=numbers;fig=figure;vol=volume;ch=chapter;p=page;pp=pages;sec=section;\
    ext=extension;apt=apartment;ref=reference;exp=expires;est=established;ca=circa;c=circa";

pub const ABBREVIATIONS: &str = "e.g=for example;i.e=that is;etc=et cetera;vs=versus;cf=compare;\
    approx=approximately;jr=junior;sr=senior;inc=incorporated;ltd=limited;corp=corporation;dept=department;\
    appt=appointment;acct=account;tel=telephone;dob=date of birth;\
    govt=government;misc=miscellaneous;avg=average;ph.d=P.H.D.;\
    phd=P.H.D.;w/=with;w/o=without;n/a=not applicable;ok=okay;sq=square;thru=through;ios=I. O.S.;.net=dot net";

pub const STREETS: &str = "st=street;dr=drive;ave=avenue;blvd=boulevard;rd=road;hwy=highway;pkwy=parkway;ln=lane;\
    ct=court;pl=place;ter=terrace;cir=circle;trl=trail;sq=square";

pub const ROOMS: &str = "ste=suite;apt=apartment;rm=room;fl=floor;bldg=building";

/// A `*` is an "s" in the plural; otherwise a comma separates singular from plural.
pub const UNITS: &str = "%=percent;°=degree*;°C=degree* Celsius;°F=degree* Fahrenheit;¢=cent*;€=euro*;£=pound*;\
    USD=U.S. dollar*;EUR=euro*;GBP=pound*;nm=nanometer*;µm=micrometer*;mm=millimeter*;cm=centimeter*;m=meter*;\
    km=kilometer*;ft=foot,feet;yd=yard*;mi=mile*;µg=microgram*;mcg=microgram*;mg=milligram*;g=gram*;kg=kilogram*;\
    oz=ounce*;lb=pound*;lbs=pound*;ml=milliliter*;mL=milliliter*;dL=deciliter*;L=liter*;gal=gallon*;tsp=teaspoon*;\
    tbsp=tablespoon*;Tbsp=tablespoon*;ns=nanosecond*;µs=microsecond*;ms=millisecond*;sec=second*;secs=second*;\
    min=minute*;mins=minute*;h=hour*;hr=hour*;hrs=hour*;yr=year*;yrs=year*;mph=mile* per hour;\
    kph=kilometer* per hour;mpg=mile* per gallon;Hz=hertz;kHz=kilohertz;MHz=megahertz;GHz=gigahertz;kB=kilobyte*;\
    KB=kilobyte*;MB=megabyte*;GB=gigabyte*;TB=terabyte*;kbps=kilobit* per second;Mbps=megabit* per second;\
    Gbps=gigabit* per second;V=volt*;W=watt*;kW=kilowatt*;MW=megawatt*;GW=gigawatt*;kWh=kilowatt hour*;\
    mA=milliamp*;mAh=milliamp hour*;kJ=kilojoule*;cal=calorie*;kcal=kilocalorie*;dB=decibel*;px=pixel*;\
    fps=frame* per second;bpm=beat* per minute;ppm=part* per million;kPa=kilopascal*;hPa=hectopascal*";

/// The unit and its hundredth, each in the singular and the plural.
pub const CURRENCIES: &str =
    "$=dollar,dollars,cent,cents;€=euro,euros,cent,cents;£=pound,pounds,penny,pence;¥=yen,yen;₹=rupee,rupees";

pub const SCALES: &str = "k=thousand;K=thousand;m=million;M=million;B=billion;bn=billion;T=trillion";

pub const SYMBOLS: &str = "&=and;&&=and;+=plus;++=plus plus;==equals;===equals;@=at;%=percent;×=times;÷=divided by;\
    ±=plus or minus;≈=approximately;≠=is not equal to;≤=is at most;≥=is at least;^=to the power of;²=squared;\
    ³=cubed;√=the square root of;∞=infinity;°=degrees;§=section;π=pi;α=alpha;β=beta;γ=gamma;δ=delta;Δ=delta;\
    θ=theta;λ=lambda;σ=sigma;Ω=omega;µ=micro";

/// Characters that Unicode does not decompose into ASCII.
pub const LETTERS: &str = "ß=ss;æ=ae;Æ=Ae;œ=oe;Œ=Oe;ø=o;Ø=O;ł=l;Ł=L;đ=d;Đ=D;ð=th;þ=th;Þ=Th;ı=i;ñ=ny;−=-;‐=-;‑=-";
