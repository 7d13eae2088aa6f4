"""Model-written sentences under their labels, for `benchmarks.classifier`. No two are alike."""

TICKETS = {
    "billing": """
        I was charged twice for the same order. Why is there an extra fee on my statement? Can you
        send me an invoice for March? My card keeps getting declined at checkout. The price on my
        receipt is higher than the one advertised. I need to change the credit card that you have on
        file. You took money from my bank after I cancelled my subscription. Do you accept PayPal?
        The VAT on this invoice looks wrong. When is my next payment due? My discount code was not
        applied to the total. Could I pay yearly instead of monthly? There is a charge of $49 that I
        do not recognise. Please put our company name on the receipts. My monthly rate went up
        without any warning. I paid last week, yet you say that I still owe you. Is it possible to
        split the cost into instalments? What is this late fee for? We are a charity, so we should
        not be paying sales tax. The direct debit failed this morning. I was billed in dollars
        rather than euros. How much will I be charged once the trial ends? Where do I send the bank
        transfer? My gift card balance was not deducted from the bill. You have overcharged me by
        ten pounds. Can I get a copy of last year's statements for my accountant? Please stop the
        automatic renewal charge. I got a reminder for an invoice that is already settled. Why did
        the payment go through for a different amount? Our finance team needs a purchase order
        number on each bill. I would like to move my payment date to the first of the month. Are
        there any fees for paying by American Express? The student discount is missing from this
        month's bill. My bank shows three pending transactions from you. I am being billed for five
        seats but we only use two. Can you explain the prorated amount? My Visa expires soon, so how
        do I add a new one? I never agreed to pay for the premium plan. Could you give me another
        week to pay? The total does not match the quote that we were given. Who do I talk to about
        an outstanding balance? I think the currency conversion cost me too much.
    """,
    "shipping": """
        My parcel has not arrived yet. Where is my order? The tracking number shows no movement
        since Monday. Can you deliver on a Saturday? The courier left the box at the wrong house. Do
        you ship to Norway? It says delivered, but there is nothing on my porch. I need to change
        the delivery address before it goes out. How long does standard delivery take? My package is
        stuck in customs. The driver never rang the bell. Can I collect it from a pickup point
        instead? I ordered two weeks ago and it still has not been dispatched. Which carrier do you
        use? Will it get here before Christmas? Only one of my two boxes turned up. Please leave the
        parcel with my neighbour. I missed the delivery, so what happens now? Is next-day service
        available in Scotland? The estimated arrival date keeps slipping. Has my order left the
        warehouse? Can you send it to a PO box? I think the post office has lost my package. Does
        someone have to be home to sign for it? My shipment went to the wrong city. Could you
        upgrade my order to express? I never got a tracking link. The van was supposed to come
        between nine and noon. Can both items be sent together? Why is my parcel still sitting at
        the depot? I am away next week, so please hold the delivery. DHL says that they cannot find
        my street. When will the sofa be delivered? The postman left my package out in the rain. Is
        overnight freight an option for large orders? It has been in transit for nineteen days. Can
        the driver call me before he arrives? I am still waiting for the books that I ordered in
        May. Do you deliver to military bases overseas? The status has said out for delivery since
        yesterday. My flat is on the fourth floor, so will they carry it up? What time will the
        courier come tomorrow?
    """,
    "account": """
        I forgot my password. How do I change my username? Please delete my profile and all my data.
        I am locked out after too many attempts. The password reset email never comes. Someone else
        has logged in as me. I want to update my email address. How do I turn on two-factor
        authentication? Can you merge my two accounts? My verification code is not accepted. I lost
        the phone that had my authenticator on it. Why was my account suspended? My surname is
        misspelled on my profile. How can I add a colleague as an admin? I cannot remember which
        email I signed up with. Please reactivate my old membership login. Can I sign in with Google
        instead? I think that I have been hacked. How do I make my profile private? I need to reset
        my security questions. Could you transfer ownership of the workspace to my manager? How do I
        log out of all my devices? It says that my username is already taken. I would like to change
        my profile picture. Please remove a former employee's access. The activation link for my new
        account has expired. I got an alert about a sign-in from another country. Can my wife and I
        share one login? How do I close my account for good? My date of birth is wrong in my
        personal details. I need new backup codes. What are the rules for choosing a password? You
        keep asking me to verify my identity. I want a copy of the personal data that you hold on
        me. My son registered under my name by mistake. How do I change the phone number linked to
        my profile? I have been banned and do not know why. Can I set up a separate user for my
        assistant? My credentials are no longer recognised. Please unlink my Facebook login. Who has
        permission to see my details? I need to recover an account that I deleted yesterday.
    """,
    "technical": """
        The app crashes as soon as I open it. Your website is very slow today. I get error 500 when
        I save a file. The screen goes blank after the latest update. Videos keep buffering on my
        tablet. The search bar does nothing when I type. My files are not syncing between devices.
        The installer freezes at ninety percent. Images do not load in Firefox. The export button
        produces an empty spreadsheet. Notifications have stopped working on Android. Your API times
        out on every request. The program uses all of my memory. There is no sound during calls. The
        page keeps refreshing by itself. Is the server down? Bluetooth pairing fails every time. The
        text overlaps the menu on small screens. Uploads stop halfway through. I found a bug in the
        calendar view. The software will not start on Windows 11. Dark mode makes the buttons
        invisible. The dashboard shows a spinning wheel forever. My battery drains whenever your app
        is running. The printer plug-in throws an exception. Half of the links lead to a 404 page.
        The firmware update failed and now the light blinks red. Charts render upside down in
        Safari. The connection drops every few minutes. Copy and paste is broken in the editor. I
        keep seeing a message about a missing DLL. The webhook fires twice for each event. Scrolling
        is laggy since version 4.2. My changes vanish when I reload. The camera is not detected in
        meetings. Offline mode does not work at all. The game hangs on the loading screen. PDF
        previews come out as garbled characters. The desktop client cannot reach the network.
        Keyboard shortcuts stopped responding. The map widget will not display on my iPhone.
        Everything freezes when I click on settings.
    """,
    "returns": """
        I would like to send these shoes back. The jacket is too small, so can I exchange it? How
        many days do I have to return something? Please email me a return label. The lamp came
        cracked and I want a replacement. You sent the wrong colour and I want to swap it. Can I
        return an item without the original box? I changed my mind about the blender. Have you
        received the dress that I sent back? Are sale items returnable? This was a gift and I do not
        want it. The jeans do not fit. Can I bring it back to one of your shops? I need a return
        authorisation number. The kettle broke after two days, so please take it back. Could I trade
        this for a larger size? What is your policy on opened products? The rug looks nothing like
        the photo and I do not want to keep it. I bought the wrong model and need to exchange it.
        When will my return be processed? Can you pick up the mattress that I am returning? The
        shirt has a hole in it, so I want another one. I want to give back one item and keep the
        rest. Why was my return rejected? Is it too late to send back a coat from January? I have
        taken the tags off, but can I still exchange it? The headphones are uncomfortable and I
        would like to return them. Can I have store credit for this unwanted scarf? How should I
        pack the monitor to send it back? I received a duplicate and want to return the spare. The
        boots are too tight, and I need the next size up. Do you take back swimwear? The replacement
        is faulty too, so I am sending it back. Where is the form for exchanges? This chair is not
        what I expected, so please take it away. My daughter already has this toy, so can we swap
        it? I am unhappy with the quality and want to return the lot. Can a personalised mug be
        returned? The ring is the wrong size. Could I exchange the blue one for the green? I tried
        the pillow for a week and do not like it. Do I need to include the accessories when I send
        it back?
    """,
}

HEADLINES = {
    "Sport": """
        United win the cup after a penalty shoot-out. Teenager breaks the world record in the 200
        metres. Injured striker will miss the rest of the season. Champion knocked out in the first
        round at Wimbledon. Rain halts play on the third day of the Test. Coach sacked after six
        straight defeats. Kenyan runner takes the Boston Marathon. Lakers edge the Celtics in
        overtime. Ferrari claims pole position at Monza. Veteran goalkeeper announces his
        retirement. Swimmer collects her fourth gold medal. Late try seals victory for Wales. Boxer
        defends his heavyweight title on points. Rookie pitcher throws a no-hitter. Cyclist keeps
        the yellow jersey in the Alps. Golfer sinks a long putt to win the Masters. Referee
        criticised over a disputed red card. Quarterback throws five touchdowns in a rout. Gymnast
        lands a perfect vault in the final. Hosts crash out of the World Cup. Skier wins the
        downhill by a hundredth of a second. Underdogs promoted to the top league. Captain scores a
        century before lunch. Hockey team ends a ten-game losing streak. Outsider romps home in the
        Grand National. Sprinter disqualified for a false start. Rowers qualify for the Olympics.
        Derby ends in a goalless draw. Top seed cruises into the semi-finals. Midfielder signs for
        Barcelona. Volleyball side stages a stunning comeback. Fans invade the pitch after the final
        whistle. Figure skater falls twice but takes bronze. Yankees clinch a playoff spot. Snooker
        star makes a maximum break. Hat-trick sends City top of the table. Wrestler pins his rival
        in under a minute. Relay squad drops the baton in the heats. New manager names his starting
        eleven. Triathlete wins despite a flat tyre. All Blacks thrash Australia in Sydney. Surfer
        rides to a third world championship. Driver spins off on the last lap. Badminton pair reach
        their first major final. Defender banned for three matches. Jockey celebrates his thousandth
        winner. High jumper clears a personal best. Rangers lose at home again. Fencer upsets the
        favourite in Paris. Tennis ace pulls out with a sore wrist. Bowler takes seven wickets on
        debut. Basketball legend joins the hall of fame. Judo team tops the medal table.
    """,
    "Money and markets": """
        Central bank raises interest rates again. Shares tumble as investors take fright.
        Supermarket chain reports record profits. Inflation falls to a two-year low. Airline to cut
        three thousand jobs. Oil prices climb above ninety dollars. Rival insurers agree to merge.
        Start-up raises fifty million in funding. House prices dip for a third month. Retailer files
        for bankruptcy. Dollar weakens against the yen. Carmaker warns of lower earnings.
        Unemployment edges up in June. Bond yields hit their highest since 2007. Chief executive
        quits after poor sales. Gold rallies as traders seek safety. Economy grows faster than
        forecast. Brewer lifts its dividend. Mortgage lending slows sharply. Hedge fund takes a
        stake in a hotel group. Exports slump as tariffs bite. Coffee chain plans a stock market
        listing. Wages fail to keep pace with prices. Lender fined for misleading savers. Factory
        orders rebound in the spring. Wall Street closes at an all-time high. Pension funds shift
        out of equities. Publisher rejects a takeover bid. Consumer spending stalls before the
        holidays. Bitcoin loses a fifth of its value. Mining giant writes off two billion. Trade
        deficit widens unexpectedly. Small firms struggle to get loans. Fashion brand doubles its
        revenue. Rating agency downgrades national debt. Steelmaker announces a share buyback.
        Recession fears grip the City. Rents soar in the capital. Toy maker misses its quarterly
        targets. Euro steadies after a volatile week. Private equity firm buys a bakery chain.
        Credit card debt reaches a new peak. Wheat futures jump on supply worries. Auditors question
        the builder's accounts. Bankers' bonuses shrink this year. Freight company cuts its outlook.
        Business confidence sinks to a low. Tech stocks lead a broad sell-off. Treasury sells ten
        billion in bonds. Shareholders revolt over executive pay. Discount stores gain market share.
        Savings rates creep upward. Furniture seller returns to profit.
    """,
    "Science": """
        Astronomers spot water on a distant planet. New species of frog found in the Amazon.
        Physicists measure the mass of the neutrino. Fossil reveals a feathered dinosaur. Rover
        drills into Martian rock. Researchers map the genome of the oak. Telescope captures the
        birth of a star. Study shows that bees can count. Chemists create a self-healing polymer.
        Ice cores record an ancient warm spell. Black holes seen colliding. Fusion experiment yields
        more energy than it uses. Octopuses may dream, biologists say. Probe returns samples from an
        asteroid. Gene editing restores sight in mice. Mathematicians prove a century-old
        conjecture. Deep-sea microbes live without oxygen. Quantum computer corrects its own errors.
        Neanderthal DNA found in cave soil. Comet will pass close to Earth. Brain cells grown in a
        dish learn a task. Geologists date the oldest known crystal. Collider hints at an unknown
        particle. Whales share songs across oceans. Solar flare is the strongest in a decade. Enzyme
        breaks down plastic in hours. Moon is older than was thought. Lab makes a superconductor at
        higher temperatures. Crows use tools to make other tools. Dark matter search comes up empty.
        Coral larvae follow sound to reefs. Protein structure solved after thirty years. Jupiter
        gains twelve new moons. Mammoth tusk tells of a long migration. Earth's inner core may be
        slowing. Plants send electrical signals when cut. Atomic clock sets a precision record.
        Bacteria evolve resistance in eleven days. Galaxy from the dawn of time puzzles theorists.
        Stem cells form a beating heart tissue. Meteorite holds the building blocks of life. Bats
        navigate by the magnetic field. Laser cools molecules to near absolute zero. Skull pushes
        back human origins. Volcanoes on Venus may still be active. Fungi link trees underground,
        experiment finds. Gravitational waves ripple through pulsar data. Tiny worm revived from
        permafrost. New element proves highly unstable. Neurons that track time are identified.
        Saturn's rings are surprisingly young. Jellyfish learn without a brain. Graphene shows a
        strange new state.
    """,
    "Arts": """
        Debut novel wins the Booker Prize. Director unveils a three-hour epic at Cannes. Rock band
        announces a reunion tour. Lost Rembrandt goes on show in Amsterdam. Soprano dazzles in a new
        Tosca. Hit musical transfers to Broadway. Singer releases a surprise album. Actress takes
        home her second Oscar. Gallery opens a Picasso retrospective. Ballet company stages a modern
        Swan Lake. Poet laureate publishes a new collection. Crime drama renewed for a fourth
        series. Orchestra appoints a young conductor. Sculptor fills a hall with paper birds.
        Comedian sells out the Edinburgh Fringe. Critics pan the superhero sequel. Jazz pianist dies
        at ninety. Hamlet returns to the Globe. Street artist paints a mural overnight. Rapper
        headlines Glastonbury. Author finishes her fantasy trilogy. Animated film charms festival
        audiences. Museum shows rare Japanese prints. Playwright turns to family history. Folk duo
        sweeps the Grammys. Photographer's portraits go on display. Violinist records the complete
        Bach sonatas. Cast revealed for the Austen adaptation. Memoir tops the bestseller list.
        Choreographer blends tango and hip-hop. Silent movie restored with a live score. Pop star
        drops a new single. Biennale celebrates textile art. Theatre revives a forgotten comedy.
        Composer premieres her first symphony. Graphic novel to become a television show. Choir
        sings a newly found carol. Documentary wins at Sundance. Watercolours by Turner come home.
        Guitarist goes solo after twenty years. Translator brings Chekhov's stories to life. Sitcom
        finale draws mixed reviews. Opera house plans a Wagner cycle. Illustrator honoured for
        picture books. Screen legend takes a stage role. Ceramics exhibition draws long queues.
        Songwriter pens a tribute to her mother. Horror film becomes a cult favourite. Literary
        festival names its guests. Dancers perform on a rooftop. Painter's late works get a fresh
        look. Drummer leaves the group mid-tour. Short story prize goes to a newcomer.
    """,
}
